"""The SQLite store of MLflow in a run's directory."""

import sqlite3
from contextlib import closing
from pathlib import Path

DATABASE = "mlruns.db"
ARTIFACTS = "mlartifacts"


def build_database_uri(database: Path) -> str:
    """Return the tracking URI of the SQLite file `database`, with `?`, `#` and `%` escaped."""
    from sqlalchemy import URL

    return URL.create("sqlite", database=str(database)).render_as_string()


def get_database_path(uri: str) -> Path | None:
    """Return the absolute path of the SQLite file that `uri` names; None for another store."""
    from sqlalchemy import make_url

    return Path(make_url(uri).database or "").resolve() if uri.startswith("sqlite:///") else None


def relocate_artifacts(database: Path) -> None:
    """Point the experiments and runs in `database` at the artifact directory beside it.

    MLflow stores absolute locations and has no API to change them after a move.
    """
    location = database.with_name(ARTIFACTS).as_uri()
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute(
            "UPDATE experiments SET artifact_location = ? WHERE artifact_location LIKE ?",
            (location, f"file:%/{ARTIFACTS}"),
        )
        connection.execute(
            "UPDATE runs SET artifact_uri = ? || '/' || run_uuid || '/artifacts' "
            "WHERE artifact_uri LIKE ?",
            (location, f"file:%/{ARTIFACTS}/%/artifacts"),
        )
