"""Renders the Helm chart."""

import json
import subprocess
from collections import defaultdict

import yaml

from support.servers import ROOT, require


def helm(*arguments, values):
    command = [require("helm"), *arguments, ROOT / "helm", "--namespace=fleet", "--values=-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def output_of(process):
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def render(values):
    by_kind = defaultdict(list)
    for resource in filter(None, yaml.safe_load_all(output_of(helm("template", "prod", values=values)))):
        by_kind[resource["kind"]].append(resource)
    return by_kind


def containers(chart):
    pods = [each["spec"]["template"]["spec"] for each in chart["Deployment"] + chart["StatefulSet"]]
    return {pod["containers"][0]["name"]: pod["containers"][0] for pod in pods}
