"""Detect the structures that the field of view truncates."""

from shared_ops.io.field_of_view import FieldOfView

# The mask of a small structure can end this far from the edge that truncates it.
SMALL_STRUCTURE_ML = 100
MAX_EDGE_GAP_MM = 10


def find_cut_off_labels(field: FieldOfView) -> set[int]:
    """Return the ids that touch the edge of `field`, and the small ones that end just before it."""
    small_labels = {
        label
        for label, indices in field.label_indices.items()
        if indices.shape[1] * field.grid.voxel_ml < SMALL_STRUCTURE_ML
    }
    # In the plane, the edge can be the skin, which a small organ may lie near.
    near_ends = field.find_labels_near_edge(MAX_EDGE_GAP_MM, axes=(2,))
    return field.find_labels_near_edge(0) | (small_labels & near_ends)
