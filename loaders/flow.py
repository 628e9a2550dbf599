"""Flow matching: noise levels, noising, and the way back."""

import torch

__all__ = ["add_noise", "shifted_uniform_t", "x0_from_velocity"]


def shifted_uniform_t(
    n: int, shift: float = 5.0, device: str | torch.device = "cpu", generator: torch.Generator | None = None
) -> torch.Tensor:
    """Noise levels in [0, 1).

    Args:
        n: How many.
        shift: Above 1, they lean toward 1.
        device: Where they go.
        generator: What draws them. It may be on any device.
    """
    u = torch.rand(n, device=device if generator is None else generator.device, generator=generator).to(device)
    return shift * u / (1 + (shift - 1) * u)


def add_noise(
    z0: torch.Tensor, t: torch.Tensor | float, noise: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The noised latent, the velocity to predict, and the noise.

    Args:
        z0: The clean latents.
        t: The noise level: a number, one for each example, or [B, F] for one for each frame. LiveWan lines the last up
            with the channels instead.
        noise: By default it is drawn from the normal distribution.
    """
    noise = torch.randn_like(z0) if noise is None else noise
    t = _lined_up(t, z0)
    return (1 - t) * z0 + t * noise, noise - z0, noise


def x0_from_velocity(z_t: torch.Tensor, v: torch.Tensor, t: torch.Tensor | float) -> torch.Tensor:
    """The clean latents that a velocity implies.

    Args:
        z_t: The noised latents.
        v: The velocity.
        t: The noise level, as for `add_noise`.
    """
    return z_t - _lined_up(t, z_t) * v


def _lined_up(t: torch.Tensor | float, latent: torch.Tensor) -> torch.Tensor | float:
    if not isinstance(t, torch.Tensor):
        return t
    if t.ndim == 2 and latent.ndim == 5:
        t = t[:, None]  # [B, F] is one level a frame, and frames come after channels
    return t.reshape(t.shape + (1,) * (latent.ndim - t.ndim)).to(latent.device)
