"""`xmr list`."""

from __future__ import annotations

import click

from xmr.cli.output import Result, format_table, print_result


def describe_result(result: Result) -> str:
    if not result["datasets"] and not result["models"]:
        return f"{result['home']} holds nothing yet. Try `xmr demo` or `xmr run CATALOGUE`."
    datasets = [[d["name"], d["items"], d["labels"], d["encoders"]] for d in result["datasets"]]
    models = [
        [f"{m['name']}/{m['version']}", " ".join(f"@{alias}" for alias in m["aliases"]), m["description"]]
        for m in result["models"]
    ]
    return "\n\n".join(
        [
            format_table(["dataset", "items", "labels", "encoders"], datasets),
            format_table(["model", "alias", ""], models),
        ]
    )


@click.command("list")
@print_result(describe_result)
def command() -> Result:
    """List the datasets and models in the workspace."""
    from xmr import tracking
    from xmr.core import workspace
    from xmr.data.dataset import Dataset

    datasets = [
        {
            "name": manifest.name,
            "fingerprint": manifest.fingerprint,
            "items": sum(manifest.splits.values()),
            "labels": len(manifest.label_names),
            "encoders": " + ".join(
                dict.fromkeys(e.model or e.kind for e in (manifest.encoders.image, manifest.encoders.text))
            ),
        }
        for manifest in (dataset.manifest for dataset in Dataset.list_all())
    ]
    return {"home": str(workspace.get_home()), "datasets": datasets, "models": tracking.list_versions()}
