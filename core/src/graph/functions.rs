//! Norms and activation functions, as compositions of primitives that the planner fuses again.

use super::{Operand, Reduction, Value};
use crate::expr::Prim;

impl Value<'_> {
    /// Scales the last axis to a root mean square of one.
    pub fn rms_norm(self, epsilon: f32) -> Self {
        let mean_square = (self * self).reduce(Reduction::Sum) / self.width() as f32;
        self * (mean_square + epsilon).map(Prim::Rsqrt)
    }

    /// The softmax of the last axis.
    pub fn softmax(self) -> Self {
        let weights = (self - self.reduce(Reduction::Max)).map(Prim::Exp);
        weights / weights.reduce(Reduction::Sum)
    }

    /// `1 / (1 + exp(-x))`.
    pub fn sigmoid(self) -> Self {
        1.0.value(self.builder) / ((-self).map(Prim::Exp) + 1.0)
    }

    /// `ln(1 + exp(x))`, in a form that cannot overflow.
    pub fn softplus(self) -> Self {
        self.zip(Prim::Max, 0.0) + ((-self.map(Prim::Abs)).map(Prim::Exp) + 1.0).map(Prim::Log)
    }

    /// `x * sigmoid(x)`.
    pub fn silu(self) -> Self {
        self / (self.map(Prim::Neg).map(Prim::Exp) + 1.0)
    }

    /// `x` times the normal distribution function, from Abramowitz and Stegun's 26.2.17, whose
    /// error is below 1e-7.
    pub fn gelu_erf(self) -> Self {
        const SERIES: [f32; 5] =
            [1.330_274_5, -1.821_256, 1.781_477_9, -0.356_563_78, 0.319_381_53];
        let size = self.map(Prim::Abs);
        let t = 1.0.value(self.builder) / (size * 0.231_641_9 + 1.0);
        let series = SERIES[1..].iter().fold(t * SERIES[0], |sum, &term| (sum + term) * t);
        let density = (self * self * -0.5).map(Prim::Exp) * std::f32::consts::TAU.sqrt().recip();
        self.zip(Prim::Max, 0.0) - size * density * series
    }

    /// GELU in its tanh form.
    pub fn gelu(self) -> Self {
        let inner = (self * self * 0.044715 + 1.0) * self * (2.0 / std::f32::consts::PI).sqrt();
        self * 0.5 * (inner.map(Prim::Tanh) + 1.0)
    }
}
