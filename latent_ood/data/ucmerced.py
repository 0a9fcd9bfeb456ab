"""The settings and figures printed in Saha et al., under UC Merced's folder names. None is our measurement."""

# Table 1.
SETTINGS = {
    "1": {
        "known": "beach chaparral overpass baseballdiamond intersection forest sparseresidential",
        "outliers": "denseresidential freeway harbor storagetanks mediumresidential runway tenniscourt",
        "unknown": "agricultural airplane buildings golfcourse mobilehomepark parkinglot river",
    },
    "2": {
        "known": "forest golfcourse harbor tenniscourt mobilehomepark freeway overpass",
        "outliers": "parkinglot sparseresidential chaparral buildings airplane storagetanks agricultural",
        "unknown": "mediumresidential river beach baseballdiamond runway denseresidential intersection",
    },
}

# Table 2 and section 3.3, in percent. The paper gives accuracies for Setting 1 only.
FIGURES = {
    "1": {
        "auroc": {"subspace": 97.67, "softmax": 94.15, "enn": 86.32, "dpn": 98.16},
        "accuracy": {"subspace": 99.21, "softmax": 98.58, "enn": 96.50, "dpn": 98.75},
    },
    "2": {"auroc": {"subspace": 94.40, "softmax": 88.88, "enn": 90.53, "dpn": 95.27}},
}
