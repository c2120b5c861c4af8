class KeptEstimator:
    pass
