"""The publications that the reports cite."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reference:
    """`label` is the citation in a sentence, and `text` the entry in the list of references."""

    label: str
    text: str


REFERENCES = {
    "ackerman2025": Reference(
        "Ackerman et al. 2025",
        "Ackerman A, Zhang Z, Hannig J, Prothero J, Marron JS (2025). Multifaceted neuroimaging "
        "data integration via analysis of subspaces. Psychometrika. doi:10.1017/psy.2025.10020",
    ),
    "beg2005": Reference(
        "Beg et al. 2005",
        "Beg MF, Miller MI, Trouvé A, Younes L (2005). Computing large deformation metric mappings "
        "via geodesic flows of diffeomorphisms. International Journal of Computer Vision "
        "61(2):139-157.",
    ),
    "benjamini1995": Reference(
        "Benjamini and Hochberg 1995",
        "Benjamini Y, Hochberg Y (1995). Controlling the false discovery rate: a practical and "
        "powerful approach to multiple testing. Journal of the Royal Statistical Society, Series B "
        "57(1):289-300. doi:10.1111/j.2517-6161.1995.tb02031.x",
    ),
    "charon2013": Reference(
        "Charon and Trouvé 2013",
        "Charon N, Trouvé A (2013). The varifold representation of nonoriented shapes for "
        "diffeomorphic registration. SIAM Journal on Imaging Sciences 6(4):2547-2580. "
        "doi:10.1137/130918885",
    ),
    "delong1988": Reference(
        "DeLong et al. 1988",
        "DeLong ER, DeLong DM, Clarke-Pearson DL (1988). Comparing the areas under two or more "
        "correlated receiver operating characteristic curves: a nonparametric approach. Biometrics "
        "44(3):837-845. doi:10.2307/2531595",
    ),
    "feydy2019": Reference(
        "Feydy et al. 2019",
        "Feydy J, Séjourné T, Vialard FX, Amari S, Trouvé A, Peyré G (2019). Interpolating between "
        "optimal transport and MMD using Sinkhorn divergences. Proceedings of Machine Learning "
        "Research 89:2681-2690.",
    ),
    "gavish2017": Reference(
        "Gavish and Donoho 2017",
        "Gavish M, Donoho DL (2017). Optimal shrinkage of singular values. IEEE Transactions on "
        "Information Theory 63(4):2137-2151.",
    ),
    "hanley1982": Reference(
        "Hanley and McNeil 1982",
        "Hanley JA, McNeil BJ (1982). The meaning and use of the area under a receiver operating "
        "characteristic (ROC) curve. Radiology 143(1):29-36. doi:10.1148/radiology.143.1.7063747",
    ),
    "haufe2014": Reference(
        "Haufe et al. 2014",
        "Haufe S, Meinecke F, Görgen K, Dähne S, Haynes JD, Blankertz B, Bießmann F (2014). On the "
        "interpretation of weight vectors of linear models in multivariate neuroimaging. "
        "NeuroImage 87:96-110. doi:10.1016/j.neuroimage.2013.10.067",
    ),
    "lila2024": Reference(
        "Lila et al. 2024",
        "Lila E, Zhang W, Rane Levendovszky S (2024). Interpretable discriminant analysis for "
        "functional data supported on random nonlinear domains with an application to Alzheimer's "
        "disease. Journal of the Royal Statistical Society, Series B 86(4):1013-1044. "
        "doi:10.1093/jrsssb/qkae023",
    ),
    "mackinnon1985": Reference(
        "MacKinnon and White 1985",
        "MacKinnon JG, White H (1985). Some heteroskedasticity-consistent covariance matrix "
        "estimators with improved finite sample properties. Journal of Econometrics 29(3):305-325. "
        "doi:10.1016/0304-4076(85)90158-7",
    ),
    "prothero2024": Reference(
        "Prothero et al. 2024",
        "Prothero J, Jiang M, Hannig J, Tran-Dinh Q, Ackerman A, Marron JS (2024). Data "
        "integration via analysis of subspaces (DIVAS). TEST 33:633-674.",
    ),
    "smith2009": Reference(
        "Smith and Nichols 2009",
        "Smith SM, Nichols TE (2009). Threshold-free cluster enhancement: addressing problems of "
        "smoothing, threshold dependence and localisation in cluster inference. NeuroImage "
        "44(1):83-98. doi:10.1016/j.neuroimage.2008.03.061",
    ),
    "vaillant2005": Reference(
        "Vaillant and Glaunès 2005",
        "Vaillant M, Glaunès J (2005). Surface matching via currents. Information Processing in "
        "Medical Imaging, Lecture Notes in Computer Science 3565:381-392. doi:10.1007/11505730_32",
    ),
    "wilson1927": Reference(
        "Wilson 1927",
        "Wilson EB (1927). Probable inference, the law of succession, and statistical inference. "
        "Journal of the American Statistical Association 22(158):209-212. "
        "doi:10.1080/01621459.1927.10502953",
    ),
    "winkler2014": Reference(
        "Winkler et al. 2014",
        "Winkler AM, Ridgway GR, Webster MA, Smith SM, Nichols TE (2014). Permutation inference "
        "for the general linear model. NeuroImage 92:381-397. doi:10.1016/j.neuroimage.2014.01.060",
    ),
    "yang2023": Reference(
        "Yang et al. 2023",
        "Yang X, Hoadley KA, Hannig J, Marron JS (2023). Jackstraw inference for AJIVE data "
        "integration. Computational Statistics & Data Analysis 180:107649.",
    ),
}
