"""`kvtier bench ...`. Each command imports its benchmark only when it runs, so that `kvtier --help` starts quickly."""

from typer import Typer

from kvtier_tools.cli.bench.decode import decode
from kvtier_tools.cli.bench.index import index
from kvtier_tools.cli.bench.no_reuse import no_reuse
from kvtier_tools.cli.bench.peer import peer
from kvtier_tools.cli.bench.prefix import prefix
from kvtier_tools.cli.bench.replay import replay
from kvtier_tools.cli.bench.router import router
from kvtier_tools.cli.bench.slow_disk import slow_disk
from kvtier_tools.cli.bench.working_set import working_set

bench = Typer(help="Measure a cluster that is started for the purpose, or other servers.", no_args_is_help=True)

bench.command()(prefix)
bench.command()(working_set)
bench.command()(decode)
bench.command()(slow_disk)
bench.command()(no_reuse)
bench.command()(router)
bench.command()(replay)
bench.command()(index)
bench.command()(peer)
