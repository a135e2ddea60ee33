"""A rule's `replay`: finds the op that made a NaN or inf. `modules` runs a model's call again, and
`loss` looks at the code between the model and `backward`."""
