"""Config and tree -> source -> cubin, and the cost model."""
