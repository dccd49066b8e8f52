_base_: ../area_table2/local_captions.yaml
dataset: {caption_coverage: 0.2}
