from shared_ops.cli.main import run

run()
