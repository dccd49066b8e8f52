# A file from cilkit embed: --cfg-options dataset.root=FILE. It has no pixels, so no views.
_base_: image_folder.yaml
dataset: {type: Embeddings}
method:
  regularizers: {intervention: None, compression: None}
