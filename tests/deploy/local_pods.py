"""A rendered chart's containers as local processes, each with a loopback address of its own.

Arguments, variables and probes are the chart's. Volumes are folders, and Services are stand-ins.
"""

import base64
import itertools
import json
import re
import shutil
from contextlib import suppress
from typing import NamedTuple

import httpx
import yaml

_RESOLVER = """
import json, pathlib, socket

usual = socket.getaddrinfo

def getaddrinfo(host, *arguments, **options):
    hosts = json.loads(pathlib.Path(__file__).with_name("names.json").read_text()).get(host, [host])
    return [entry for each in hosts for entry in usual(each, *arguments, **options)]

socket.getaddrinfo = getaddrinfo
"""


def expand_variables(text, variables):
    """As the kubelet does in a container's arguments."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: variables[found[1]] if found[1] else "$", text)


class Pod(NamedTuple):
    process: object
    address: str
    labels: dict
    container: dict

    def passes(self, probe):
        asked = self.container[probe]["httpGet"]
        (port,) = [
            p["containerPort"] for p in self.container["ports"] if p["name"] == asked["port"]
        ]
        with suppress(httpx.TransportError):
            return httpx.get(f"http://{self.address}:{port}{asked['path']}").status_code == 200
        return False


class LocalPods:
    def __init__(self, cluster, rendered, model):
        self.apply(rendered)
        self.pods = []
        self._reserved = []
        self._cluster, self._model = cluster, model
        self._addresses = (f"127.0.0.{number}" for number in itertools.count(2))
        (cluster.folder / "sitecustomize.py").write_text(_RESOLVER)
        self._publish()

    def apply(self, rendered):
        """As an upgrade does, for the pods that start from now on."""
        objects = filter(None, yaml.safe_load_all(rendered))
        self.objects = {(each["kind"], each["metadata"]["name"]): each for each in objects}

    def start(self, deployment, address=None):
        template, address = (
            self.objects["Deployment", deployment]["spec"]["template"],
            address or next(self._addresses),
        )
        (container,), root = template["spec"]["containers"], self._cluster.folder / address
        volumes = {volume["name"]: volume for volume in template["spec"]["volumes"]}
        mounts = [mount["mountPath"] for mount in container["volumeMounts"]]
        for mount, path in zip(container["volumeMounts"], mounts, strict=True):
            self._fill(root / path[1:], volumes[mount["name"]])
        variables = {"PYTHONPATH": str(self._cluster.folder)}

        def expand(text):
            text = expand_variables(text, variables)
            text = re.sub(rf"(^|=)({'|'.join(mounts)})/", rf"\1{root}\2/", text)
            return re.sub(r"tcp://([a-z][\w-]*):(\d+)", self._through_service, text)

        for variable in container["env"]:
            match variable.get("valueFrom"):
                case {"fieldRef": {"fieldPath": "status.podIP"}}:
                    value = address
                case {"secretKeyRef": wanted}:
                    data = self._secret(wanted["name"])
                    value = (
                        data.get(wanted["key"]) if wanted.get("optional") else data[wanted["key"]]
                    )
                case _:
                    value = expand(variable["value"])
            variables[variable["name"]] = value
        process = self._cluster.start(*map(expand, container["args"]), variables=variables)
        self.pods.append(Pod(process, address, template["metadata"]["labels"], container))
        self._publish()
        return self.pods[-1]

    def reserve_router(self):
        """An address for a later router, which a frontend must be told of when it starts."""
        self._reserved.append(next(self._addresses))
        return self._reserved[-1]

    def delete(self, pod):
        pod.process.terminate()
        assert pod.process.wait(60) == 0
        self.pods.remove(pod)
        self._publish()

    def _members(self, service):
        selector = self.objects["Service", service]["spec"]["selector"]
        return [pod.address for pod in self.pods if selector.items() <= pod.labels.items()]

    def _through_service(self, found):
        """A list of routers, of which the client picks one as kube-proxy would."""
        (port,) = self.objects["Service", found[1]]["spec"]["ports"]
        assert port["port"] == int(found[2])
        addresses = dict.fromkeys(self._members(found[1]) + self._reserved)
        return ",".join(f"tcp://{address}:{found[2]}" for address in addresses)

    def _publish(self):
        """As the cluster's DNS does, before the pods are ready only if the Service asks."""
        names = {
            name: self._members(name)
            for (kind, name), each in self.objects.items()
            if kind == "Service" and each["spec"].get("clusterIP") == "None"
            if each["spec"]["publishNotReadyAddresses"]
        }
        partial = self._cluster.folder / "names.partial"
        partial.write_text(json.dumps(names))
        partial.replace(partial.with_suffix(".json"))

    def _secret(self, name):
        data = self.objects["Secret", name]["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def _fill(self, folder, volume):
        folder.mkdir(parents=True)
        files = {}
        match volume:
            case {"secret": {"secretName": name, "items": items}}:
                files = {item["path"]: self._secret(name)[item["key"]] for item in items}
            case {"configMap": {"name": name}}:
                files = self.objects["ConfigMap", name]["data"]
            case {"persistentVolumeClaim": {"claimName": name}}:
                assert ("PersistentVolumeClaim", name) in self.objects
                shutil.copy(self._model, folder)
        for name, text in files.items():
            (folder / name).write_text(text)
