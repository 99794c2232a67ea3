"""StepGame (Shi et al. 2022): spatial reasoning over several hops."""
