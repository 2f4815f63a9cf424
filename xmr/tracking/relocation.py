"""MLflow stores absolute artifact URIs, so those of a copied or moved workspace must be rewritten."""

from __future__ import annotations

from urllib.parse import unquote

import sqlalchemy

# MLflow has no API that changes these columns.
URI_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def relocate_artifacts(database_uri: str, home_url: str) -> None:
    """Point every URI under a previous location of the workspace at `home_url`."""
    with sqlalchemy.create_engine(database_uri, poolclass=sqlalchemy.NullPool).begin() as connection:
        experiments = connection.exec_driver_sql("SELECT name, artifact_location FROM experiments").all()
        previous_urls = {
            location.rsplit("/", 2)[0]
            for name, location in experiments
            if unquote(location).endswith(f"/artifacts/{name}")
        }
        for previous_url in previous_urls - {home_url}:
            for table, column in URI_COLUMNS:
                statement = sqlalchemy.text(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE instr({column}, :old) = 1"
                )
                connection.execute(statement, {"old": f"{previous_url}/", "new": f"{home_url}/"})
