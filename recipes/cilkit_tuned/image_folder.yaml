# Your own pictures: --cfg-options dataset.root=FOLDER
_base_: [../_base_/settings/image_folder.yaml, ../_base_/methods/cilkit_tuned.py]
