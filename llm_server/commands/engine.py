"""`engine`: the llama-server that `serve` runs."""

import re
import shutil
import signal
import sys

import click

from llm_server.errors import SetupError

_UNCHANGED = "The engine that serve uses has not changed."


@click.group()
def engine() -> None:
    """Build a faster llama-server for this machine, or go back to the default."""


@engine.command()
@click.option("--jobs", type=click.IntRange(min=1), metavar="N", help="Compilers to run at once.")
@click.option("--cpu-only", is_flag=True, help="Build though this machine has a GPU, which will go unused.")
@click.option("--conda-tools", is_flag=True, help="Use conda-forge's compiler and cmake, not the machine's.")
@click.option("--source", metavar="URL|FILE", help="Take the source archive from here.")
@click.option("--sha256", metavar="HEX", help="The checksum of --source, if it is not the pinned release.")
def build(
    jobs: int | None, cpu_only: bool, conda_tools: bool, source: str | None, sha256: str | None
) -> None:
    """Compile llama-server for this CPU, check it, and have `serve` use it. Takes minutes."""
    from llm_server.embedded.engine_build import build_engine
    from llm_server.embedded.engine_source import PINNED, Release
    from llm_server.embedded.machine import has_nvidia_driver

    if sha256 is not None and not (source and re.fullmatch("[0-9a-fA-F]{64}", sha256)):
        raise click.UsageError("--sha256 takes 64 hexadecimal digits, and goes with --source.")
    if sys.platform != "linux":
        raise SetupError("engine build needs Linux. Here, put a llama-server of your own on PATH.")
    if has_nvidia_driver() and not cpu_only:
        raise SetupError(
            "This machine has an NVIDIA driver. The default engine can use its GPU, and a built one cannot. "
            "To run on the CPU all the same, add --cpu-only."
        )
    if own := shutil.which("llama-server"):
        click.echo(f"Note: serve will go on using {own} until that is taken off PATH.", err=True)
    release = Release(source or PINNED.source, (sha256 or PINNED.sha256).lower())
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        program = build_engine(release, jobs, conda_tools)
    except KeyboardInterrupt:
        raise SetupError(f"Stopped. {_UNCHANGED} Run the command again to go on from here.") from None
    except SetupError as error:
        raise SetupError(f"{error}\n{_UNCHANGED}") from None
    click.echo(f"Built {program}")
    click.echo(f"But {own} is on PATH, and comes first." if own else "serve uses it from its next start.")


@engine.command()
def reset() -> None:
    """Delete the built llama-server, so that `serve` uses the default again."""
    from llm_server.embedded.engine_build import remove_engine

    if remove_engine():
        click.echo("The built engine is deleted. Restart serve if it is running.")
    else:
        click.echo("No engine has been built for this machine.")
