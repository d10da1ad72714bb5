"""`dlq list`, `show` and `redrive`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer
from typer import Argument, Option

from ..options import Config, DataDir, Json

if TYPE_CHECKING:
    from ...workflows.admin.letters import Letters

T = TypeVar("T")
Tenant = Annotated[str | None, Option(help="Only this tenant's.")]
Code = Annotated[str | None, Option(help="Only those that failed with this error code.")]

commands = typer.Typer()
dlq = typer.Typer(help="Work that failed: look at it, and try it again.", no_args_is_help=True)
commands.add_typer(dlq, name="dlq")


@dlq.command("list")
def list_letters(
    tenant: Tenant = None,
    code: Code = None,
    redriven: Annotated[bool, Option("--redriven", help="Also those already redriven.")] = False,
    limit: Annotated[int, Option(ge=1, help="Show this many of the latest.")] = 100,
    config: Config = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """List dead letters, oldest first."""
    from ..output.dlq import print_letters

    entries, total = _run(
        lambda letters: letters.latest(limit, tenant=tenant, code=code, with_redriven=redriven),
        config,
        data_dir,
    )
    print_letters(entries, total=total, redriven=redriven, as_json=as_json)


@dlq.command()
def show(
    letter_id: Annotated[int, Argument(metavar="ID", help="From `dlq list`.")],
    config: Config = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Show one dead letter: its request, waiters and attempts."""
    from ..output.dlq import print_letter

    print_letter(_run(lambda letters: letters.find(letter_id), config, data_dir), as_json=as_json)


@dlq.command()
def redrive(
    ids: Annotated[list[int] | None, Argument(metavar="[ID]...", help="From `dlq list`.")] = None,
    everything: Annotated[bool, Option("--all", help="Every letter not yet redriven.")] = False,
    tenant: Tenant = None,
    code: Code = None,
    again: Annotated[bool, Option("--again", help="Also those already redriven.")] = False,
    timeout_s: Annotated[
        int | None, Option(ge=1, help="The new deadline. Default: job_timeout_s.")
    ] = None,
    config: Config = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Send dead letters' requests again. The replies go to their waiters."""
    from ..output.dlq import print_redrive

    if everything == bool(ids):
        raise typer.BadParameter("Name the letters to redrive, or else pass --all.")
    named = set(ids or ())
    done = _run(
        lambda letters: letters.redrive(
            named, tenant=tenant, code=code, again=again, timeout_s=timeout_s
        ),
        config,
        data_dir,
    )
    print_redrive(done, as_json=as_json)
    if len(done.requests_sent) < len(named):
        raise typer.Exit(1)


def _run(work: Callable[[Letters], Awaitable[T]], config: Path | None, data_dir: Path | None) -> T:
    from ...workflows.admin.letters import Letters
    from ...workflows.running.config import data_folder, load_settings
    from .. import process

    async def main() -> T:
        async with Letters.open(load_settings(config), data_folder(data_dir)) as letters:
            return await work(letters)

    return process.run(main())
