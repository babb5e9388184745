"""MONAI Label datastores for a directory of scans and for a DICOMweb server."""

import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dicomweb_client import DICOMwebClient
from monailabel.datastore.local import LocalDatastore
from monailabel.interfaces.datastore import DefaultLabelTag
from pydicom import Dataset, dcmread

from shared_ops.bundling.bundle import read_segment_codes
from shared_ops.ecosystem.served_model import ServedModel
from shared_ops.ecosystem.slicer_labels import convert_to_model_ids, read_submitted_mask
from shared_ops.io.checks import find_present_ids
from shared_ops.io.nifti import write_labels, write_volume
from shared_ops.io.reader import read_volume
from shared_ops.outputs.mask_exports import get_seg_name, write_mask_exports
from shared_ops.utils.errors import UsageError
from shared_ops.utils.image_errors import ImageError

Metadata = dict[str, Any]
_MODALITIES = ("CT", "MR")
# Without transcoding, so that the command and the server decode the same bytes.
_ANY_TRANSFER_SYNTAX = (("application/dicom", "*"),)


class DirectoryDatastore(LocalDatastore):
    """Stores each submitted mask with the model's label ids, whatever the client's numbering.

    Args:
        models: the segmentation models, by name.
        options: those of MONAI Label's `LocalDatastore`.
    """

    def __init__(
        self, directory: str | Path, models: Mapping[str, ServedModel], **options: Any
    ) -> None:
        self.models = models
        super().__init__(str(directory), **options)

    def get_scan_source(self, image_uri: str) -> str:
        """Return the path to segment for the file that the client displays."""
        return image_uri

    def save_label(
        self, image_id: str, label_filename: str, label_tag: str, label_info: Metadata
    ) -> str:
        """Save a mask. One that fits no model is saved unchanged, and training reports why."""
        with tempfile.TemporaryDirectory() as directory:
            converted_path = Path(directory, "mask.nii.gz")
            fields = self._convert_mask(image_id, Path(label_filename), label_info, converted_path)
            path = str(converted_path) if fields else label_filename
            return super().save_label(image_id, path, label_tag, label_info | fields)

    def _convert_mask(
        self, image_id: str, path: Path, metadata: Metadata, converted_path: Path
    ) -> Metadata:
        """Write `converted_path` and return its metadata; return {} if no conversion applies."""
        image_uri = self.get_image_uri(image_id)
        if not image_uri or not metadata.get("label_info"):
            return {}
        try:
            scan = read_volume(image_uri)
            mask, segment_names = read_submitted_mask(path, metadata, scan)
        except ImageError:
            return {}
        if segment_names is None:
            return {}
        for model in sorted(self.models, key=lambda name: name != metadata.get("model")):
            ids_by_name = self.models[model].labels
            try:
                converted = convert_to_model_ids(mask, segment_names, ids_by_name)
            except ImageError:
                continue
            write_labels(converted.array, scan, converted_path)
            used_names = {segment_names[value] for value in find_present_ids(mask.array)}
            return _describe_labels(ids_by_name, used_names) | {"model": model}
        return {}


def _describe_labels(ids_by_name: Mapping[str, int], used_names: set[str]) -> Metadata:
    """A crop's and a head's labels share ids, so the name that the client used is kept."""
    names = sorted(ids_by_name, key=used_names.__contains__)
    names_by_id = sorted({ids_by_name[name]: name for name in names}.items())
    return {
        "label_names": {name: label_id for label_id, name in names_by_id},
        "label_info": [{"name": name, "idx": label_id} for label_id, name in names_by_id],
    }


class DicomWebDatastore(DirectoryDatastore):
    """Serves the CT and MR series of `client` by SeriesInstanceUID, cached in `directory`.

    MONAI Label's own class reads a series with ITK, which accepts missing slices and ignores a
    gantry tilt, and it misnames the segments of a DICOM SEG when a label is absent.
    """

    def __init__(
        self, client: DICOMwebClient, directory: Path, models: Mapping[str, ServedModel]
    ) -> None:
        self.client = client
        self.directory = directory.resolve()
        super().__init__(self.directory, models, extensions=("*.nii.gz", "*.nii", "*.nrrd"))

    def list_images(self) -> list[str]:
        return [
            str(series.SeriesInstanceUID)
            for modality in _MODALITIES
            for series in self._search_series(Modality=modality)
        ]

    def get_unlabeled_images(self, label_tag: Any = None, labels: Any = None) -> list[str]:
        return sorted(set(self.list_images()) - set(self.get_labeled_images()))

    def get_image_uri(self, image_id: str) -> str:
        """Return the series as a NIfTI file; download it if its instance count has changed.

        Raises:
            UsageError: the server has no series with the UID `image_id`.
            ImageError: the series is not one valid volume.
        """
        is_uid = re.fullmatch(r"\d[\d.]*", image_id)
        matches = self._search_series(SeriesInstanceUID=image_id) if is_uid else []
        if not matches:
            # The client may have uploaded a file under this id.
            if image_uri := super().get_image_uri(image_id):
                return image_uri
            raise UsageError(f"the DICOMweb server has no series with the UID {image_id}")
        uids = (str(matches[0].StudyInstanceUID), image_id)
        instance_count = len(self.client.search_for_instances(*uids, get_remaining=True))
        series_directory = self.directory / image_id
        if len(list(series_directory.glob("*.dcm"))) != instance_count:
            self._download_series(*uids)
        return super().get_image_uri(image_id)

    def get_scan_source(self, image_uri: str) -> str:
        """Return the DICOM files, whose headers hold more than the NIfTI copy's."""
        series_directory = Path(image_uri.removesuffix(".nii.gz"))
        is_cached = series_directory.parent == self.directory and series_directory.is_dir()
        return str(series_directory) if is_cached else image_uri

    def save_label(
        self, image_id: str, label_filename: str, label_tag: str, label_info: Metadata
    ) -> str:
        """Save a mask, and store a final one with named segments on the server as DICOM SEG."""
        label_id = super().save_label(image_id, label_filename, label_tag, label_info)
        source = Path(self.get_scan_source(self.get_image_uri(image_id)))
        if label_tag == DefaultLabelTag.FINAL and source.is_dir():
            self._upload_seg(label_id, source)
        return label_id

    def _search_series(self, **filters: str) -> list[Dataset]:
        matches = self.client.search_for_series(search_filters=filters, get_remaining=True)
        return list(map(Dataset.from_json, matches))

    def _download_series(self, study_uid: str, series_uid: str) -> None:
        series_directory = self.directory / series_uid
        shutil.rmtree(series_directory, ignore_errors=True)
        series_directory.mkdir()
        try:
            instances = self.client.iter_series(study_uid, series_uid, _ANY_TRANSFER_SYNTAX)
            for index, instance in enumerate(instances):
                instance.save_as(series_directory / f"{index:05}.dcm")
            scan = read_volume(series_directory)
            with tempfile.TemporaryDirectory() as directory:
                write_volume(scan.array, scan, Path(directory, "scan.nii.gz"))
                self.add_image(series_uid, str(Path(directory, "scan.nii.gz")), {})
        except BaseException:
            # A complete directory marks the NIfTI copy as current.
            shutil.rmtree(series_directory)
            raise

    def _upload_seg(self, label_id: str, series_directory: Path) -> None:
        scan = read_volume(series_directory)
        metadata = self.get_label_info(label_id, DefaultLabelTag.FINAL)
        path = Path(self.get_label_uri(label_id, DefaultLabelTag.FINAL))
        mask, names = read_submitted_mask(path, metadata, scan)
        if not names:
            return
        values = sorted(find_present_ids(mask.array) or names)
        names = {value: names.get(value, f"label_{value}") for value in values}
        model = self.models.get(metadata.get("model", ""))
        codes = read_segment_codes(model.initial_bundle.root) if model else {}
        file_name = get_seg_name("mask")
        with tempfile.TemporaryDirectory() as directory:
            causes = write_mask_exports(
                scan, "mask", mask.array, names, codes, [file_name], Path(directory)
            )
            if causes:
                raise ImageError(path, f"is saved, but the series {causes[0]}")
            self.client.store_instances([dcmread(Path(directory, file_name))])
