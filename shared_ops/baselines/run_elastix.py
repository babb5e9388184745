"""Register with elastix's default affine and B-spline stages: a script that needs itk-elastix.

Arguments: FIXED_SCAN MOVING_SCAN MOVING_LABELS OUTPUT_DIRECTORY
"""

import sys

if __name__ == "__main__":
    import itk

    fixed, moving, labels = (itk.imread(path, itk.F) for path in sys.argv[1:4])
    parameters = itk.ParameterObject.New()
    for stage in ("affine", "bspline"):
        parameters.AddParameterMap(parameters.GetDefaultParameterMap(stage))
    warped, transform = itk.elastix_registration_method(fixed, moving, parameter_object=parameters)
    itk.imwrite(warped, f"{sys.argv[4]}/warped.nii.gz")
    transform.SetParameter("FinalBSplineInterpolationOrder", "0")
    warped = itk.transformix_filter(labels, transform).astype(itk.UC)
    itk.imwrite(warped, f"{sys.argv[4]}/warped_labels.nii.gz")
