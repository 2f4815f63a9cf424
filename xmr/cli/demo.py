"""`xmr demo`."""

from __future__ import annotations

import click

from xmr.cli.output import Result, print_result
from xmr.cli.run import prepare_and_train, serve_afterwards
from xmr.cli.training import describe_model

NAME = "demo"
HOST = "127.0.0.1"


def format_result(result: Result) -> str:
    trained = describe_model(result) if "test" in result else f"The model {NAME} is already trained."
    return f"{trained}\nTry searching for: giraffe"


@click.command("demo")
@click.option("--port", type=click.IntRange(1, 65535), default=8000)
@click.option("--no-serve", is_flag=True, help="Stop after training.")
@print_result(format_result)
def command(port: int, no_serve: bool) -> Result:
    """Run the whole pipeline on emoji, then serve the search page.

    The images are OpenMoji's (CC BY-SA 4.0), and their names and groups are Unicode's.
    """
    from xmr import tracking
    from xmr.core import workspace
    from xmr.core.progress import print_status
    from xmr.data.sources.demo import write_catalogue
    from xmr.serving.launch import check_address

    if not no_serve:
        check_address(HOST, port)
    if champion := tracking.find_champion(NAME):
        result = {"model": NAME, "version": champion.version, "run_id": champion.run_id}
    else:
        catalogue = write_catalogue(workspace.get_home() / "demo")
        print_status(f"The catalogue is {catalogue}")
        result = prepare_and_train(str(catalogue), NAME, {})
    if not no_serve:
        serve_afterwards(NAME, HOST, port, None)
    return result
