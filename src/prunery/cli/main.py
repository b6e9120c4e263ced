"""The entry point: run a command, and turn each way it can fail into one message."""

import errno
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import nullcontext

from prunery_runtime.errors import PruneryError, PruneryWarning, is_out_of_memory, suggestion

_MODULES = dict.fromkeys(("fit", "demo", "prune", "train"), "training_commands")
_MODULES |= dict.fromkeys(("bench", "quantize"), "model_commands")
_MODULES |= {name: f"{name}_command" for name in ("eval", "predict", "export", "report")}
_MODULES |= dict.fromkeys(("sweep", "flops"), "paper_commands")
_PACKAGES = {"PIL": "pillow", "yaml": "pyyaml"}
_RESUME = "What it has finished is kept: give the same command again to go on."


def main(words: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if words is None else list(words)
    resumable = (
        f" {_RESUME}"
        if words[:1] and words[0] in ("fit", "demo", "prune", "train", "sweep")
        else ""
    )
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _run(words)
    except PruneryError as error:
        return _fail(f"Error: {error}", 2)
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        # A part missing from a package that is there is another kind of fault.
        if not module or sys.modules.get(module):
            raise
        # Not through `say`, whose library may be the missing one.
        print(
            f"Error: this command needs the package {_PACKAGES.get(module, module)!r}, which is "
            "not installed. Add it, or install prunery with its dependencies.",
            file=sys.stderr,
        )
        return 2
    except KeyboardInterrupt:
        return _fail(f"Stopped.{resumable}", 130)
    except UnicodeEncodeError as error:
        return _fail(f"Error: {error.object!r} cannot be written in {error.encoding}.", 2)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return _fail(
                f"Error: the disk is full ({error.strerror}). Free some space.{resumable}", 2
            )
        return _fail(f"Error: {error}", 2)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        return _fail("Error: there is not enough memory for this model at this image size.", 2)


def _run(words: list[str]) -> int:
    # Here, so that a library which it lacks is named like any other.
    from prunery.cli.parser import COMMANDS, build_parser

    parser, commands = build_parser(papers="-h" in words or "--help" in words)
    if words and not words[0].startswith("-") and words[0] not in COMMANDS:
        raise PruneryError(f"There is no command {words[0]!r}.{suggestion(words[0], COMMANDS)}")
    arguments, unknown = parser.parse_known_args(words)
    if unknown:
        # The papers are loaded only for a command that may have one of their flags.
        parser, commands = build_parser(papers=True)
        arguments, unknown = parser.parse_known_args(words)
    arguments.overrides = unknown
    if unknown and arguments.command != "sweep":
        commands.get(arguments.command, parser).refuse(unknown[0])
    if arguments.command is None:
        parser.print_help()
        return 0
    module = importlib.import_module(f"prunery.cli.{_MODULES[arguments.command]}")
    from prunery.cli.output import json_alone

    with warnings.catch_warnings(), json_alone() if arguments.json else nullcontext():
        warnings.simplefilter("always", PruneryWarning)
        warnings.showwarning = _show_warning
        return getattr(module, f"{arguments.command}_command")(arguments) or 0


def _show_warning(message: object, *_: object, **__: object) -> None:
    from prunery.terminal import say

    say(f"Warning: {message}")


def _fail(message: str, status: int) -> int:
    from prunery.terminal import say

    say(" ".join(message.splitlines()))
    return status
