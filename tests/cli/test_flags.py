"""What every command's flags have in common."""

from argparse import _AppendAction, _SubParsersAction

import pytest

from segserve.cli import make_parser

PARSER = make_parser()
(COMMANDS,) = (a.choices for a in PARSER._actions if isinstance(a, _SubParsersAction))


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_of_one_value_refuses_a_second(command, capsys):
    flags = [
        action
        for action in COMMANDS[command]._actions
        if action.option_strings and action.nargs != 0 and not isinstance(action, _AppendAction)
    ]
    assert len(flags) > 10
    for action in flags:
        flag = action.option_strings[-1]
        values = ("0/2", "1/2") if flag == "--shard" else list(action.choices or ("0", "1"))
        count = action.nargs if isinstance(action.nargs, int) else 1
        if flag == "--max-drop":
            values = "0", "0.5"
        if flag == "--version":
            values = "1", "2"
        with pytest.raises(SystemExit):
            PARSER.parse_args([command, flag, *[values[0]] * count, flag, *[values[1]] * count])
        assert f"{flag}: it is set twice" in capsys.readouterr().err


def test_flag_and_its_negation_are_refused_together(capsys):
    with pytest.raises(SystemExit):
        PARSER.parse_args(["serve", "--optimize", "--no-optimize"])
    assert "set twice" in capsys.readouterr().err


def test_same_value_may_be_repeated_and_lists_still_join():
    given = PARSER.parse_args(
        ["eval", "a", "b", "--model", "m", "--model=m", "--scales", "1", "--scales", "2"]
    )
    assert (given.model, given.scales) == ("m", ["1", "2"])
