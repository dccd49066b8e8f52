_base_: ../area_table2/local_captions.yaml
