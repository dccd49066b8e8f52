_base_: vib_loss.yaml
method:
  regularizers: {intervention: None, compression: None}
