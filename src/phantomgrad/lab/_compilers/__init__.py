"""What each installed compiler does to the phantom, and to honest code that needs rounding.

`probes` holds the four computations and `settings` the rows. `survey` gives each row to a
`worker` process, which calls one of the `via_*` modules, and `table` shows what came back.
"""
