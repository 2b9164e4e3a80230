"""`status`: what /stats shows, read from Redis."""

import click
import msgspec

from llm_server.commands.settings import Load, with_settings
from llm_server.commands.storage import running_service
from llm_server.commands.tables import print_table


@click.command()
@click.option("--json", "as_json", is_flag=True, help="As /stats gives it.")
@with_settings
def status(load: Load, as_json: bool) -> None:
    """Show the queue and the models."""
    from llm_server.scheduler.status import public_status

    with running_service(load()) as (store, config):
        now = public_status(store, config)
    if as_json:
        click.echo(msgspec.json.encode(now))
        return
    click.echo(f"Ready           {'yes' if now.ready else 'no'}")
    click.echo(f"Workers         {now.workers}")
    click.echo(f"Running model   {now.running_model or 'none'}")
    click.echo(f"Queue           {now.queue.waiting} waiting, {now.queue.running} running")
    click.echo(f"Estimated wait  {now.queue.estimated_wait_sec:g} s\n")
    print_table(
        ("MODEL", "STATE", "CONTEXT", "SLOTS", "RUNNING", "WAIT"),
        [
            (
                m.id,
                "up" if m.state == "loaded" else m.state,
                m.context or "-",
                m.slots,
                m.running,
                f"{m.estimated_wait_sec:g} s",
            )
            for m in now.models
        ],
    )
