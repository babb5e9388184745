"""The methods and folds of the CDD-GAN experiment."""
