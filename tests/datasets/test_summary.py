import contextlib
from dataclasses import replace

import numpy as np
import pytest

from rltutor import Dataset, InputError
from rltutor.cli import main
from rltutor.datasets.summary import describe


def test_the_report(data):
    data.provenance |= {"note\x1b[2J": "a\nb", "assumed": ["A guess."]}
    report = describe(data).splitlines()
    assert report[:4] == [
        "episodes      3 (2 terminated, 1 truncated)",
        "steps         9",
        "length        mean 3, min 2, median 3, max 4",
        "return        mean 28.33, min 1.5, median 40.5, max 43",
    ]
    assert report[7:12] == [
        "provenance",
        '  policy: "by hand"',
        r'  note\x1b[2J: "a\nb"',
        "warnings",
        "  - A guess.",
    ]
    assert "1 of 3 episodes have no action probabilities" in report[12]


@pytest.mark.parametrize("logp, warning", [(0.0, "placeholder"), (0.5, "above 1"), (-0.5, "- none")])
def test_doubtful_probabilities(data, logp, warning):
    episodes = [replace(episode, action_logp=np.full(len(episode), logp)) for episode in data]
    assert warning in describe(Dataset(episodes, data.observation_space, data.action_space))


def test_the_inspect_command(tmp_path, capsys, recwarn):
    path = tmp_path / "log.csv"
    path.write_text("x,y,action,reward,t\n1,2,0,3,0.02\n3,4,1,4,0.04\n")
    assert main(["inspect", str(path)]) == 2
    assert "-c ROLE NAME" in capsys.readouterr().err
    assert main(["inspect", str(path), "-c", "observations", "x,y", "-c", "step", ""]) == 0
    report = capsys.readouterr().out
    assert "return        mean 7," in report
    assert "(2,), float32" in report
    assert report.count("no end flag") == 1
    assert not recwarn


def test_names_do_not_steer_the_terminal(tmp_path, capsys, load):
    name, table = "a\x1b[31m\x9b\r$x", "obs,action,reward,\x1b[2J\n1,0,1,0"
    (tmp_path / f"{name}.csv").write_text(table)
    (tmp_path / f"{name}.tsv").write_text(table + "\n1,0,x,0\n")
    with pytest.raises(InputError) as refusal:
        load(tmp_path / f"{name}.tsv")
    said = [str(refusal.value), load(tmp_path / f"{name}.csv")[1]]
    for command in (
        ["inspect", f"{tmp_path}/{name}.csv"],
        ["inspect", f"{tmp_path}/{name}.tsv"],
        ["inspect", "a", name],
        ["run", f"{tmp_path}/{name}.ipynb"],
    ):
        with contextlib.suppress(SystemExit):
            main(command)
        said.append("".join(capsys.readouterr()))
    for text in said:
        assert text.replace("\n", "").isprintable() and r"a\x1b[31m\x9b\r$x" in text


def test_names_in_plots_are_not_formulas(data):
    from rltutor.teaching.figures.offline_dataset import plot_coverage

    figure = plot_coverage({"team_$1_vs_$2": data, "\x1b": data})
    figure.draw_without_rendering()
    assert [panel.get_title("left")[:4] for panel in figure.axes[:2]] == ["team", r"\x1b"]
