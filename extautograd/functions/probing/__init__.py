"""What the wrappers that estimate share. A backward passes through these in order:

    estimator   keeps a wrapper's memory, and sums `grad_y J` a term at a time
    call        holds `fn` at one call's arguments, under the user's `settings`
    tables      lays those out as real tables, and makes the probes that `numerics` asks for
    running     calls `fn`, here or on an executor

`columns`, `doubts` and `estimate` serve finite differences alone.
"""
