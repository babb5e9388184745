"""The MONAI Label app."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dicomweb_client import DICOMwebClient
from dicomweb_client.session_utils import create_session_from_user_pass
from monailabel.config import settings
from monailabel.interfaces.app import MONAILabelApp
from monailabel.interfaces.datastore import DefaultLabelTag
from monailabel.interfaces.tasks.infer_v2 import InferTask, InferType
from monailabel.interfaces.tasks.train import TrainTask

from shared_ops import __version__
from shared_ops.datasets.labelled_dataset import read_labelled_dataset
from shared_ops.ecosystem.label_datastores import DicomWebDatastore, DirectoryDatastore
from shared_ops.ecosystem.served_model import ServedModel, Submission
from shared_ops.ecosystem.slicer_nrrd import convert_to_nrrd
from shared_ops.workflows.corrections import STEPS

Request = dict[str, Any]
_INFER_TYPES_BY_STAGE: dict[str | None, Any] = {
    "generator": InferType.OTHERS,
    "classifier": InferType.CLASSIFICATION,
}


class BundleInferenceTask(InferTask):
    def __init__(self, served: ServedModel, device: str, datastore: DirectoryDatastore) -> None:
        infer_type = _INFER_TYPES_BY_STAGE.get(served.stage, InferType.SEGMENTATION)
        options = {"into": list(served.labels)} if served.stage == "generator" else {}
        super().__init__(
            infer_type,
            served.labels,
            3,
            served.initial_bundle.inherited_metadata["description"],
            options,
        )
        self.served = served
        self.device = device
        self.datastore = datastore
        # Load the network now, so that the first request does not wait for it.
        served.open_latest(device)

    def is_valid(self) -> bool:
        return True

    def __call__(self, request: Request) -> tuple[str | None, Request]:
        source = self.datastore.get_scan_source(request["image"])
        path, fields = self.served.infer(source, self.device, request.get("into"))
        if path is None:
            return None, fields
        if request.get("result_extension") != ".nrrd":
            return str(path), fields
        nrrd_path = path.with_name(path.name.replace(".nii.gz", ".nrrd"))
        try:
            convert_to_nrrd(path, nrrd_path)
        finally:
            path.unlink()
        return str(nrrd_path), fields


class BundleTrainingTask(TrainTask):
    def __init__(self, served: ServedModel, device: str, validation_directories: list[str]) -> None:
        super().__init__(f"Fine-tune {served.name} on the submitted labels")
        self.served = served
        self.device = device
        self.validation_directories = validation_directories

    def config(self) -> Request:
        return {"steps": STEPS}

    def stats(self) -> Request:
        return {"versions": list(map(str, self.served.versions))}

    def __call__(self, request: Request, datastore: DirectoryDatastore) -> Request:
        submissions = [
            Submission(
                datastore.get_image_info(image_id)["path"],
                datastore.get_label_uri(image_id, DefaultLabelTag.FINAL),
                datastore.get_label_info(image_id, DefaultLabelTag.FINAL),
            )
            for image_id in datastore.get_labeled_images()
        ]
        datasets = [
            read_labelled_dataset(Path(directory)) for directory in self.validation_directories
        ]
        result = self.served.fine_tune(
            submissions,
            validation=[case for dataset in datasets for case in dataset.validation],
            device=self.device,
            steps=int(request.get("steps", STEPS)),
        )
        return asdict(result) | {"bundle": result.bundle and str(result.bundle)}


class App(MONAILabelApp):
    def __init__(self, app_dir: str, studies: str, conf: dict[str, str]) -> None:
        self.options = json.loads(conf["shiftseg"])
        models = [ServedModel(root, Path(app_dir, "model")) for root in self.options["bundles"]]
        self.served = {model.name: model for model in models}
        self.segmenters = {
            model.name: model for model in models if model.stage not in _INFER_TYPES_BY_STAGE
        }
        # Slicer creates a segment for each of these, so they must not include domain names.
        names = (name for model in self.segmenters.values() for name in model.labels)
        labels = list(dict.fromkeys(names))
        super().__init__(
            app_dir, studies, conf, "shiftseg", "For research only", __version__, labels
        )

    def init_datastore(self) -> DirectoryDatastore:
        if not self.studies.startswith(("http://", "https://")):
            return DirectoryDatastore(
                self.studies,
                self.segmenters,
                extensions=settings.MONAI_LABEL_DATASTORE_FILE_EXT,
                auto_reload=settings.MONAI_LABEL_DATASTORE_AUTO_RELOAD,
                read_only=settings.MONAI_LABEL_DATASTORE_READ_ONLY,
            )
        url = self.studies.rstrip("/")
        session = None
        if username := settings.MONAI_LABEL_DICOMWEB_USERNAME:
            session = create_session_from_user_pass(
                username, settings.MONAI_LABEL_DICOMWEB_PASSWORD
            )
        directory = Path(self.app_dir, "dicomweb", hashlib.sha256(url.encode()).hexdigest()[:8])
        return DicomWebDatastore(DICOMwebClient(url, session), directory, self.segmenters)

    def init_infers(self) -> dict[str, InferTask]:
        return {
            name: BundleInferenceTask(model, self.options["device"], self.datastore())
            for name, model in self.served.items()
        }

    def init_trainers(self) -> dict[str, TrainTask]:
        validation = self.options["validation"]
        return {
            name: BundleTrainingTask(
                model, self.options["device"], [path for key, path in validation if key == name]
            )
            for name, model in self.served.items()
            if model.is_trainable
        }
