"""`export_stablehlo`: torch_xla's export, with each op's origin as its location.
`program` labels the ops; `bytecode` reads the labels back, and `text` prints them."""
