# Fresh-CL, table III. With n experts, a task's are frozen with a chance of n / 11.
recipes:
  - fresh_cl_table3/experts_22
  - fresh_cl_table3/experts_11
  - fresh_cl_table3/experts_8
  - fresh_cl_table3/experts_4
  - fresh_cl_table3/experts_2
  - fresh_cl_table3/shared_gate
  - fresh_cl_table3/one_etf
seeds: [0, 1, 2]
options: {keep_checkpoints: last, method.aggregator.text_weight: 0}
