"""The program behind train.py and mra-train: configuration, logging, figures and the run folder."""
