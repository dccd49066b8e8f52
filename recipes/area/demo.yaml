# Handwritten digits that scikit-learn ships, small enough for two cores.
_base_: image_folder.yaml
backbone: {arch: ViT-B-32}
dataset: {type: Digits, shots: 60, test_shots: 30}
