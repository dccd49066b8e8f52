_base_: ../area_table2/authors_captions.yaml
