import contextlib
import io
import sys

import ray

from rltutor.runtime.quiet import silence_harmless_messages


def test_a_worker_reports_every_error_in_a_finaliser_but_the_order_to_exit(ray_session):
    @ray.remote(num_cpus=0)
    def printed(error):
        class Doomed:
            def __del__(self):
                raise error

        silence_harmless_messages()
        with contextlib.redirect_stderr(io.StringIO()) as stream:
            Doomed()
        return stream.getvalue()

    assert ray.get(printed.remote(SystemExit(1))) == ""
    assert "ValueError: news" in ray.get(printed.remote(ValueError("news")))


def test_the_readers_own_process_keeps_its_hook(ray_session, monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", sys.__unraisablehook__)
    silence_harmless_messages()
    assert sys.unraisablehook is sys.__unraisablehook__
