"""What the numerical tests share: the reference, the description of a case, and the back ends that run one."""
