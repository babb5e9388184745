"""Run a parsed command, also under torchrun, and map its errors to exit statuses."""

import io
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from functools import partial

from shared_ops import ranks
from shared_ops.utils.errors import UsageError, find_user_error


def execute_command(arguments: Namespace) -> int:
    """Return the exit status. A user error is printed as one line; other exceptions propagate."""
    try:
        return _run_distributed(arguments)
    except Exception as error:
        cause = find_user_error(error)
        if cause is None or isinstance(error, BrokenPipeError):
            raise
        print(f"error: {cause}", file=sys.stderr)
        return 2 if isinstance(cause, UsageError) else 1


def _run_distributed(arguments: Namespace) -> int:
    run_command = partial(arguments.run_command, arguments)
    ranks.join()
    is_main_process = ranks.is_main_process()
    with redirect_stdout(sys.stdout if is_main_process else io.StringIO()):
        if arguments.is_distributed:
            status = run_command()
        else:
            status = ranks.run_on_main_process(run_command)
    ranks.leave()
    # torchrun terminates the main process as soon as another rank exits with a nonzero status.
    return status if is_main_process else 0
