"""A client that names and numbers segments as 3D Slicer's MONAI Label plugin does."""

import json
import time
from email import message_from_bytes

import numpy as np
import requests

from shared_ops.io.reader import read_labels, read_volume
from tests.helpers import save_nifti

UNEXPORTED_NAMES = ("background", "foreground_scribbles", "background_scribbles")


class SlicerClient:
    """`segments` maps each segment's name to its boolean mask, in the order of creation."""

    def __init__(self, url, directory):
        self.url = url
        self.directory = directory
        self.session = requests.Session()
        self.session.trust_env = False

    def send(self, method, path, **options):
        response = self.session.request(method, self.url + path, timeout=600, **options)
        if not response.ok:
            raise requests.HTTPError(f"{response.status_code}: {response.text}")
        return response

    def get_info(self):
        return self.send("GET", "/info/").json()

    def open_scan(self, image_id):
        """Download the scan, and create an empty segment for each of the app's labels."""
        self.image_id = image_id
        path = self.directory / "downloaded.nii.gz"
        path.write_bytes(self.send("GET", "/datastore/image", params={"image": image_id}).content)
        self.scan = read_volume(path)
        empty = np.zeros(self.scan.grid.shape, bool)
        self.segments = dict.fromkeys(self.get_info()["labels"], empty)

    def run_inference(self, model):
        """Import the result into `segments`. Returns the mask and the result's parameters."""
        self.model = model
        form = {"params": json.dumps({"result_extension": ".nrrd", "result_dtype": "uint8"})}
        response = self.send("POST", f"/infer/{model}", params={"image": self.image_id}, data=form)
        header = f"Content-Type: {response.headers['content-type']}\r\n\r\n".encode()
        parts = message_from_bytes(header + response.content).get_payload()
        parameters = json.loads(parts[0].get_payload(decode=True))
        path = self.directory / "result.nrrd"
        path.write_bytes(parts[1].get_payload(decode=True))
        mask = read_labels(path)
        names = parameters["label_names"]
        if isinstance(names, dict):
            names = sorted(names, key=names.get)
        for value, name in enumerate((name for name in names if name != "background"), start=1):
            if name:
                self.segments[name] = mask.array == value
        return mask, parameters

    def submit_label(self):
        """`idx` counts all segments, but voxel values count only the exported ones."""
        labels = np.zeros(self.scan.grid.shape, np.uint8)
        label_info = []
        for index, (name, mask) in enumerate(self.segments.items()):
            if name not in UNEXPORTED_NAMES:
                label_info.append({"name": name, "idx": index + 1})
                labels[mask] = len(label_info)
        path = save_nifti(self.directory / "submitted.nii.gz", labels, self.scan.grid.affine)
        self.upload_label(path, {"label_info": label_info, "model": self.model})

    def upload_label(self, path, parameters):
        self.send(
            "PUT",
            "/datastore/label",
            params={"image": self.image_id},
            data={"params": json.dumps(parameters)},
            files={"label": (path.name, path.read_bytes())},
        )

    def download_label(self):
        query = {"label": self.image_id, "tag": "final"}
        path = self.directory / "stored.nii.gz"
        path.write_bytes(self.send("GET", "/datastore/label", params=query).content)
        return read_labels(path)

    def train_model(self, timeout=900, **overrides):
        """Train in the server's background process, with the options that the app lists."""
        options = self.get_info()["trainers"][self.model]["config"] | overrides
        self.send("POST", f"/train/{self.model}", json=options)
        deadline = time.monotonic() + timeout
        while (task := self.send("GET", "/train/").json())["status"] in ("SUBMITTED", "RUNNING"):
            assert time.monotonic() < deadline
            time.sleep(1)
        assert task["status"] == "DONE", task["details"]
