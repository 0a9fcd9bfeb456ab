"""Figures as printed in Rainey et al., keyed by our names for their sets. None of these is our measurement."""

KS = (1, 10, 100)

# Appendix C: validation accuracy of instances A to D.
INSTANCES = {"A": 0.67, "B": 0.81, "C": 0.82, "D": 0.91}

# Table 1: percent outliers at each k.
OUTLIERS = {
    "test_noisy": {"A": (1.6, 1.5, 1.6), "B": (1.3, 1.1, 1.0), "C": (1.6, 1.5, 1.3), "D": (1.6, 1.7, 1.5)},
    "source_clean": {
        "A": (66.2, 72.4, 74.6),
        "B": (92.0, 94.1, 87.4),
        "C": (48.3, 50.8, 44.6),
        "D": (90.6, 93.9, 92.6),
    },
    "target_clean": {"A": (30.2, 26.6, 24.8), "B": (30.3, 28.3, 18.2), "C": (15.8, 14.7, 9.0), "D": (32.1, 32.9, 26.1)},
    "elevation_30": {
        "A": (87.7, 89.5, 81.6),
        "B": (88.6, 91.2, 71.9),
        "C": (81.6, 84.2, 64.9),
        "D": (95.6, 93.0, 82.5),
    },
    "coil": dict.fromkeys("ABCD", (100.0, 100.0, 100.0)),
    "rayleigh": dict.fromkeys("ABCD", (100.0, 100.0, 100.0)),
}

# Table 2: percent correct; inliers and their percent correct; outliers and their percent correct.
CORRECT = {
    "test_noisy": {
        "A": (95.7, 9838, 95.9, 162, 82.7),
        "B": (93.7, 9870, 94.0, 130, 69.2),
        "C": (94.3, 9845, 94.5, 155, 80.0),
        "D": (96.1, 9836, 96.4, 164, 74.4),
    },
    "source_clean": {
        "A": (98.4, 454, 98.9, 891, 98.2),
        "B": (91.0, 107, 83.2, 1238, 91.7),
        "C": (99.1, 695, 99.9, 650, 98.3),
        "D": (93.5, 127, 96.1, 1218, 93.2),
    },
    "target_clean": {
        "A": (69.0, 939, 76.3, 406, 52.2),
        "B": (79.9, 937, 84.7, 408, 68.6),
        "C": (81.1, 1132, 82.8, 213, 72.3),
        "D": (87.2, 913, 91.7, 432, 77.8),
    },
    "elevation_30": {
        "A": (26.3, 14, 35.7, 100, 25.0),
        "B": (67.5, 13, 61.5, 101, 68.3),
        "C": (44.7, 21, 71.4, 93, 38.7),
        "D": (80.7, 5, 100.0, 109, 79.8),
    },
}

# Table 3: the minimum, mean and maximum over 50 seeds of mean class accuracy.
ACCURACY = {
    "reference": (0.901, 0.962, 0.984),
    "test_noisy": (0.877, 0.941, 0.970),
    "source_clean": (0.729, 0.944, 0.996),
    "target_clean": (0.699, 0.789, 0.865),
    "elevation_30": (0.105, 0.539, 0.956),
}

# Table 4: Pearson's r and its p-value at each k.
CORRELATION = {
    "test_noisy": ((-0.13, 0.36), (-0.22, 0.12), (-0.16, 0.27)),
    "source_clean": ((0.26, 0.07), (0.26, 0.07), (0.26, 0.07)),
    "target_clean": ((0.36, 0.01), (0.30, 0.03), (0.33, 0.02)),
    "elevation_30": ((0.02, 0.90), (-0.08, 0.57), (0.06, 0.70)),
}
