"""Command-line flags, derived from the settings' declarations. Values are read as YAML."""

import argparse
import functools
import json
import re
from collections.abc import Sequence
from typing import Any, NoReturn, get_args

from pydantic.fields import FieldInfo

from truestep.components.errors import SetupError, suggest
from truestep.components.optim.schedules import Schedule, schedule_to_dict
from truestep.pipelines.settings.base import RunSettings
from truestep.pipelines.settings.fields import mentioned_types
from truestep.pipelines.settings.files import overlay, parse, read_settings
from truestep.pipelines.settings.subjects import by_subject

EPILOG = """Values are YAML, so a schedule is --lr '{kind: linear, start: 1e-3, end: 0}'. A dotted
flag sets one part of a setting, as in --env-kwargs.g 9.8. Flags beat the --config file, which
beats a preset, which beats the defaults."""


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str | None, epilog: str | None = None) -> None:
        self.positionals: list[str] = []
        super().__init__(prog, description=description, epilog=epilog, allow_abbrev=False)

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        self.positionals += [f"{name.upper()} " for name in names if not name.startswith("-")]
        return super().add_argument(*names, **options)

    def error(self, message: str) -> NoReturn:
        raise SetupError(message)


def parse_settings(
    parser: Parser, config_class: type[RunSettings], argv: Sequence[str]
) -> tuple[argparse.Namespace, dict[str, Any]]:
    """The command's own options, and the settings that the `--config` file and the flags give."""
    parser.add_argument(
        "--config",
        action="append",
        metavar="FILE",
        help="settings as YAML or JSON; later files win",
    )
    fields, argv = (
        config_class.model_fields,
        _with_negative_values([_with_dashes(word) for word in argv]),
    )
    for subject, names in by_subject(fields).items():
        group = parser.add_argument_group(subject)
        for name in names:
            _add_flag(group, name, fields[name])
    for flag in dict.fromkeys(word.partition("=")[0] for word in argv if word.startswith("--")):
        head, dot, path = flag[2:].partition(".")
        if dot and (name := head.replace("-", "_")) in fields:
            parser.add_argument(
                flag, dest=f"{name}.{path.replace('-', '_')}", help=argparse.SUPPRESS
            )
        elif flag not in parser._option_string_actions:
            hint = suggest(flag, parser._option_string_actions)
            raise SetupError(f"{parser.prog} has no setting {flag}{hint}")

    # Not every flag, which would fill a screen.
    parser.usage = f"%(prog)s {''.join(parser.positionals)}[--SETTING VALUE ...]"
    options = parser.parse_args(argv)
    flags = {
        name: _value(name, words, config_class)
        for name, words in vars(options).items()
        if name.partition(".")[0] in fields
    }
    return options, functools.reduce(overlay, [*map(read_settings, options.config or ()), flags])


def parse_own_flags(parser: Parser, argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """The command's own options, and the other words, for settings of recipes not yet known."""
    return parser.parse_known_args([_with_dashes(word) for word in argv])


def _add_flag(group: Any, name: str, field: FieldInfo) -> None:
    kinds = mentioned_types(field.annotation)
    default = field.get_default(call_default_factory=True)
    shown = "" if default in (None, {}, ()) else f" [{as_typed(default)}]"
    text = f"{field.description or ''}{shown}".replace("%", "%%")
    shared = {"dest": name, "default": argparse.SUPPRESS}
    if bool in kinds and tuple not in kinds:
        group.add_argument(
            _flag(name), nargs="?", const="true", metavar="BOOL", help=text, **shared
        )
        off = {"action": "store_const", "const": "false", "help": argparse.SUPPRESS}
        group.add_argument(_flag(f"no_{name}"), **off, **shared)
    else:
        choices = "|".join(kind for kind in kinds if isinstance(kind, str))
        nargs = "*" if tuple in kinds and kinds[0] is not dict else None
        group.add_argument(_flag(name), nargs=nargs, metavar=choices or "X", help=text, **shared)


def as_typed(value: Any) -> str:
    """A setting's value as one would write it after its flag."""
    if isinstance(value, tuple):
        return " ".join(map(as_typed, value)) or "[]"
    if isinstance(value, Schedule):
        usual = {"warmup": 0, "duration": None}
        value = {k: v for k, v in schedule_to_dict(value).items() if usual.get(k, ...) != v}
    if isinstance(value, dict):
        entries = (
            f"{key}: {json.dumps(x, default=str)}".replace('"', "") for key, x in value.items()
        )
        return f"'{{{', '.join(entries)}}}'"
    return json.dumps(value, default=str).strip('"')


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _with_dashes(word: str) -> str:
    if not word.startswith("--"):
        return word
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value


def _with_negative_values(words: list[str]) -> list[str]:
    """argparse takes `-1` and `-0.1` for values, but `-1e-1` for a flag."""
    joined: list[str] = []
    for word in words:
        follows_a_flag = bool(joined) and joined[-1].startswith("--") and "=" not in joined[-1]
        if follows_a_flag and re.fullmatch(r"-\.?\d[\d_.]*(e[-+]?\d+)?|-\.?inf", word, re.I):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _value(name: str, words: str | list[str], config_class: type[RunSettings]) -> Any:
    field = config_class.model_fields.get(name)
    takes_one_name = field is not None and str in get_args(field.annotation)
    if (
        takes_one_name
        and isinstance(words, list)
        and re.fullmatch(r"[^\d[\n][^,\n]*", "\n".join(words))
    ):
        return None if words == ["null"] else words[0]  # It takes a name, or else a list.
    if isinstance(words, list):
        text = ",".join(word.rstrip(",") for word in words)
        return parse(text if text.startswith("[") or text == "null" else f"[{text}]", _flag(name))
    if field and words != "null" and (field.annotation is str or "Path" in str(field.annotation)):
        return words
    return parse("null" if words == "None" else words, _flag(name))
