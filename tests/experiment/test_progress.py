import io
import sys
from types import SimpleNamespace

import rich.console

from cnf.progress import progress_bar


def test_a_pipe_gets_nothing_even_if_colours_are_forced(capfd, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    with progress_bar("Training") as report:
        report(0.5, "step 5")
    assert capfd.readouterr() == ("", "")


def test_a_terminal_gets_a_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with progress_bar("Training") as report:
        report(0.5, "step 5")
    assert "step 5" in terminal.getvalue()


def test_a_notebook_gets_one_output_that_is_updated_and_then_cleared(monkeypatch):
    shown = []
    output = SimpleNamespace(update=lambda bundle, raw: shown.append(bundle["text/html"]))
    monkeypatch.setitem(
        sys.modules, "IPython.display", SimpleNamespace(display=lambda *_, **__: output)
    )
    monkeypatch.setattr(rich.console, "_is_jupyter", lambda: True)
    with progress_bar("Training") as report:
        report(0.5, "a < b")
    bar, cleared = shown
    assert '<progress value="0.500">' in bar
    assert bar.endswith("a &lt; b")
    assert cleared == ""
