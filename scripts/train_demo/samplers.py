"""The samplers that suit the demo model, built by stock diffusers alone."""

from functools import partial

import diffusers

SAMPLERS = {
    "euler": diffusers.EulerDiscreteScheduler.from_config,
    "euler_a": diffusers.EulerAncestralDiscreteScheduler.from_config,
    "dpmpp_2m": diffusers.DPMSolverMultistepScheduler.from_config,
    "dpmpp_2m_karras": partial(
        diffusers.DPMSolverMultistepScheduler.from_config, use_karras_sigmas=True
    ),
    "unipc": diffusers.UniPCMultistepScheduler.from_config,
    "ddim": diffusers.DDIMScheduler.from_config,
    "heun": diffusers.HeunDiscreteScheduler.from_config,
    "lcm": diffusers.LCMScheduler.from_config,
}
