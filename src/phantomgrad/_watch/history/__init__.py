"""Account for all that happens to a gradient or a weight between two steps of its optimizer.

In an inspected step each tensor has a *trail*: a snapshot just before everything that could change
it. Two neighbours on a trail show what one cause did. For a gradient, the trail might be

    zero_grad    backward delivers d    clip_grad_norm_    the optimizer
       old             None                    d               0.3 d

from which follows that the optimizer gets d, times a factor that the third line put on. Nothing is
looked at before the optimizer's turn, so the device is read once. Rules judge what is found.

`gradients` and `weights` lay the trails, and `account` reads one gradient's.
"""
