"""A constant-velocity Kalman filter for one box, in continuous time, so that frames may have any spacing."""

from fyolo.tracking.boxes import Box

# The units are box sizes and seconds. The variances are ByteTrack's at 30 FPS. The process noise is below ByteTrack's,
# for a steadier velocity to extrapolate through occlusions.
_MEASUREMENT_VARIANCE = 0.05**2
_INITIAL_COVARIANCE = 0.1**2, 0.0, 1.875**2  # position, cross term, velocity
_POSITION_NOISE, _VELOCITY_NOISE = 0.025, 0.035  # variance added per second
_MAX_MOTION_SECONDS = 3.0  # so that a stationary object is still matched after a long outage
_MAX_GROWTH_SECONDS = 0.25  # a box shrinks as it becomes occluded, so its size is not extrapolated for longer


class BoxFilter:
    """Filters the center and the size.

    The four coordinates are independent and their noise is relative to the box size, so they share one 2x2 covariance.
    """

    def __init__(self, xyxy: Box, time: float) -> None:
        self.time = time  # of the last measurement
        self._box, self._covariance = xyxy, _INITIAL_COVARIANCE
        self._velocity = 0.0, 0.0, 0.0, 0.0  # of the center's x and y, and of half the width and height

    def predict_box(self, time: float) -> Box:
        (left, top, right, bottom), (dx, dy, half_dw, half_dh) = self._box, self._velocity
        elapsed = time - self.time
        motion_seconds = elapsed if elapsed < _MAX_MOTION_SECONDS else _MAX_MOTION_SECONDS
        growth_seconds = elapsed if elapsed < _MAX_GROWTH_SECONDS else _MAX_GROWTH_SECONDS
        dx, dy = dx * motion_seconds, dy * motion_seconds
        half_dw, half_dh = half_dw * growth_seconds, half_dh * growth_seconds
        if right - left + 4 * half_dw < 0 or bottom - top + 4 * half_dh < 0:  # it would shrink to less than half
            half_dw = half_dh = 0
        return left + dx - half_dw, top + dy - half_dh, right + dx + half_dw, bottom + dy + half_dh

    def update(self, xyxy: Box, time: float) -> Box:
        """Add the measurement `xyxy`, and return the filtered box."""
        position_gain, velocity_gain = self._update_covariance(time - self.time)
        left, top, right, bottom = self.predict_box(time)
        d_left, d_top, d_right, d_bottom = xyxy[0] - left, xyxy[1] - top, xyxy[2] - right, xyxy[3] - bottom
        dx, dy, half_dw, half_dh = self._velocity
        self.time = time
        self._velocity = (
            dx + velocity_gain * (d_right + d_left) / 2,
            dy + velocity_gain * (d_bottom + d_top) / 2,
            half_dw + velocity_gain * (d_right - d_left) / 2,
            half_dh + velocity_gain * (d_bottom - d_top) / 2,
        )
        self._box = (
            left + position_gain * d_left,
            top + position_gain * d_top,
            right + position_gain * d_right,
            bottom + position_gain * d_bottom,
        )
        return self._box

    def _update_covariance(self, elapsed: float) -> tuple[float, float]:
        """Account for `elapsed` seconds and one measurement. Return the gains of the position and the velocity."""
        position_variance, cross_term, velocity_variance = self._covariance
        position_variance += elapsed * (
            _POSITION_NOISE + 2 * cross_term + elapsed * (velocity_variance + elapsed * _VELOCITY_NOISE / 3)
        )
        cross_term += elapsed * (velocity_variance + elapsed * _VELOCITY_NOISE / 2)
        velocity_variance += elapsed * _VELOCITY_NOISE
        residual_variance = position_variance + _MEASUREMENT_VARIANCE
        position_gain, velocity_gain = position_variance / residual_variance, cross_term / residual_variance
        self._covariance = (
            (1 - position_gain) * position_variance,
            (1 - position_gain) * cross_term,
            velocity_variance - velocity_gain * cross_term,
        )
        return position_gain, velocity_gain
