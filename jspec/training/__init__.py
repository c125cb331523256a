"""A run of `jspec train`: its prompts, its answers, its folder and its clock."""
