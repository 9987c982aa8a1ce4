# The simulations of Appendix B (Figures 5 to 7) of "Interpretable discriminant analysis for
# functional data supported on random nonlinear domains", on any mesh:
#
#     python scripts/simulate.py configs/appendix-b.yaml --mesh brainstem.vtk
#
# This is not a study of subjects, so `torchfos fit` does not take it. See docs/comparison.md.
mesh: brainstem.vtk               # Any surface file. The paper's has 642 vertices.
output: runs/appendix-b           # Paths are relative to this file.

sizes: [128, 256, 512, 1024]      # Training subjects, half in each class. As many again validate.
strengths: [0.2, 0.4, 0.6]        # The paper's alpha: the classes' means differ by alpha x mu.
covariances: [equal, unequal]     # Unequal: one class has the sigma_j in reverse order.
test_size: 20000
repeats: 50
fewer_repeats: {forest: 10}       # For slow methods; 0 skips one.

# Maps are sums of the lowest eigenfunctions v_j that are not constant. The paper gives neither
# sigma_j nor mu. With these, the true direction is as smooth as a typical subject.
modes: 40
spread_decay: 0.5                 # sigma_j = j^-0.5
mean_decay: 1.5                   # mu is a multiple of the sum of j^-1.5 v_j,
separation: 2.5                   # of this Mahalanobis length under equal covariances.

seed: 0
