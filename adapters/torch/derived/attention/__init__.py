"""The tensor `attention_logits`. `watcher` looks for attention among a module's ops, `fused` and
`unfused` know its two forms, and `extremes` reduces the logits block by block."""
