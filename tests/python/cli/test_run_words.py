"""`farstep run` hands its words to the Python package."""

import json

import pytest

from servers import run_command


@pytest.mark.parametrize(
    "words", [[], ["--help"], ["--version", "-m", "a b", "--", "++", "", "status", "$HOME"]]
)
def test_every_word_reaches_python_untouched(tmp_path, words):
    (tmp_path / "farstep").mkdir()
    (tmp_path / "farstep/__init__.py").touch()
    (tmp_path / "farstep/run.py").write_text(
        "import json\ndef main(words):\n    print(json.dumps(words))\n    return 7\n"
    )
    result = run_command("run", *words, env={"PYTHONPATH": str(tmp_path)})
    assert (result.returncode, json.loads(result.stdout)) == (7, words)


def test_the_help_lists_it():
    assert "\n  run " in run_command("--help").stdout
