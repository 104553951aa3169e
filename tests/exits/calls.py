"""Calls that take a narrow Array, or a variable, out of autocast's hands.

A call is Python source whose last statement is its value. An indented line continues the call
above it, and is joined to it by "; " in the call's name.
"""

import numpy as np

_rng = np.random.default_rng(0)

# Arrays in the narrow run. They are long enough for a sum in 16 bits to stall.
NARROW = {
    "ones": np.ones(1001),
    "h": _rng.uniform(0.5, 1.5, 3000),
    "g": _rng.uniform(0.5, 1.5, 3000),
    "big": _rng.normal(0, 400, 3000),  # its squares overflow float16
    "X": _rng.uniform(0.5, 1.5, (6000, 4)) + 4 * (np.arange(6000) % 2)[:, None],
    "E": _rng.uniform(0.5, 1.5, (3, 3000)),
    "S": np.eye(6) * 4 + 0.25,
    "img": _rng.uniform(0, 1, (12, 16)),
    "p": (_weights := _rng.uniform(0.5, 1.5, 3000)) / _weights.sum(),
}
VARIABLES = {"v": _rng.uniform(0.5, 1.5, (6000, 4))}
PLAIN = {"plain": _rng.uniform(0.5, 1.5, 3000).astype(np.float32), "y": np.arange(6000) % 2}

# The calls that cannot be made right, by name, with what each raises instead. All others are right.
MUST_RAISE = {
    "np.asarray(Image.fromarray(img))": AttributeError,
    'safetensors.numpy.load(safetensors.numpy.save({"a": X}))["a"]': AttributeError,
    "np.frombuffer(h.tobytes(), h.dtype)": AttributeError,
    "np.frombuffer(h, h.dtype)": TypeError,
    "np.frombuffer(h.tobytes(), np.float32)": AttributeError,
    "np.frombuffer(h.tobytes(), h.dtype.name)": AttributeError,
    "np.asarray(memoryview(h)).cumsum()": TypeError,
    "as_strided(img, (12,), (sum(img.strides),))[...] = 9; img": ValueError,
    "np.ndarray((10, 14, 3, 3), img.dtype, img, 0, img.strides * 2)": TypeError,
    "np.asarray(h)[:5] = 9; h": ValueError,
    "a = np.asarray(h); a *= 2; h": ValueError,
    "a = np.asarray(h); a -= 1; a": ValueError,
    "np.asarray(h, copy=False)[0] = 9; h": ValueError,
    "np.ascontiguousarray(h)[0] = 9; h": ValueError,
    "plain.cumsum(out=h); h": TypeError,
    "plain.take(y[:3000], out=h); h": TypeError,
    'ndimage.gaussian_filter(img.astype("f4"), 1, output=img); img': ValueError,
    'np.random.default_rng(0).random(dtype="f4", out=h); h': ValueError,
    (
        'with np.nditer(img, op_flags=["readwrite"]) as it:; for x in it: x[...] = 2 * x; img'
    ): ValueError,
    (
        'it = np.nditer(img, flags=["multi_index"], op_flags=["readwrite"]); '
        "img[it.multi_index] = 9; img"
    ): ValueError,
    'safetensors.torch.load(safetensors.numpy.save({"a": X}))["a"].float().numpy()': AttributeError,
    "torch.from_numpy(X).float().numpy()": TypeError,
}
# bfloat16's probabilities do not sum to one as closely as NumPy demands.
MUST_RAISE_IN_BFLOAT16 = dict.fromkeys(
    (f"np.random.{x}(0).choice(3000, 500, p=p).mean()" for x in ("default_rng", "RandomState")),
    ValueError,
)

# The warnings that a call may give. Any other fails its test.
WARNINGS = {
    # Some versions of SciPy give this one in float32 too.
    "optimize.minimize(lambda x: ((x - 2) ** 2).sum(), h[:3]).x": "invalid value:RuntimeWarning",
    "np.random.default_rng(0).shuffle(X); X": "you are shuffling",
    "np.random.RandomState(0).shuffle(X); X": "you are shuffling",
    "np.random.RandomState(0).shuffle(h); h": "you are shuffling",
    "torch.from_numpy(np.asarray(X)).sum(0).float().numpy()": ".*is not writable",
    "np.matrix(X).sum(0)": "the matrix subclass:PendingDeprecationWarning",
}

CALLS = {
    "numpy": """
        np.asarray(ones).sum()
        np.array(X).mean(0)
        np.ascontiguousarray(X.T).T.sum(0)
        np.asarray(h).cumsum()
        np.asarray(big).var()
        np.linalg.norm(np.asarray(big))
        np.array([h, g]).T.sum(0)
        np.sum([row for row in X], 0)
        np.mean([x for x in h])
        np.array([x for x in h]).cumsum()
        np.array([h[0], h[1]])
        np.array([h[0], 1.0, 2])
        plain.dot(h)
        y.dot(X)
        np.asarray(X).T @ np.asarray(X)
        sum(x for x in np.nditer(h))
        np.fromiter(h, float).sum()
        math.fsum(h)
        np.vectorize(lambda x: x * x)(big).sum()
        np.apply_along_axis(np.sum, 0, X)
        np.polynomial.Polynomial.fit(h, g + h, 1).convert().coef
        np.matrix(X).sum(0)
        np.ma.masked_greater(X, 5).mean(0).filled(0)
        np.ma.masked_invalid(big).std()
        np.ma.array(plain, mask=plain > 1).__mul__(h).sum()
        np.testing.assert_allclose(h, h.astype(np.float32), rtol=1e-6); 1
        np.testing.assert_array_equal(h, h.copy()); 1
        np.testing.assert_array_almost_equal(h, h); 1
        raises(np.testing.assert_allclose, h, g)
        np.random.default_rng(0).choice(3000, 500, p=p).mean()
        np.random.RandomState(0).choice(3000, 500, p=p).mean()
        np.random.default_rng(0).normal(h, 0.1)
        np.random.default_rng(0).permutation(X).sum(0)
        np.random.default_rng(0).choice(X, 6000).sum(0)
        np.random.default_rng(0).shuffle(X); X
        np.random.RandomState(0).shuffle(X); X
        np.random.RandomState(0).shuffle(h); h
        np.r_[h, g].cumsum()
        np.c_[h, g].sum(0)
        np.asarray(v).sum(0)
        np.array([v, v]).sum(1)
        y.dot(v)
    """,
    "scipy": """
        special.softmax(h)
        special.softmax(X, axis=0)
        special.log_softmax(h)
        special.logsumexp(h)
        special.logsumexp(X, axis=0)
        special.expit(h)
        special.erf(h)
        signal.convolve(h, g)
        signal.fftconvolve(h, g)
        signal.correlate2d(img, S)
        signal.lfilter([1.0], [1.0, -0.999], h)
        signal.welch(big)[1]
        signal.detrend(big)
        signal.resample(h, 100)
        linalg.norm(big)
        linalg.norm(X, axis=0)
        linalg.solve(S, h[:6])
        linalg.svd(X, compute_uv=False)
        linalg.expm(S)
        linalg.cholesky(S)
        linalg.toeplitz(h[:600]).sum(0)
        spatial.distance.cosine(h, g)
        spatial.distance.euclidean(big, g)
        spatial.distance.cdist(E, E)
        spatial.distance.jensenshannon(h, g)
        spatial.KDTree(X).query(X[:3] + 1)[0]
        stats.entropy(p)
        stats.zscore(X)
        stats.pearsonr(h, h + g)[0]
        stats.describe(big).variance
        stats.gmean(X)
        stats.sem(X)
        stats.ttest_ind(h, g + 0.25)[0]
        stats.rankdata(h)
        stats.norm.logpdf(h).sum()
        sparse.csr_array(X).sum(0)
        sparse.csr_array(np.ones((2, 6000), "f4")) @ X
        sparse.coo_array((h, (y[:3000], y[:3000]))).toarray()
        ndimage.gaussian_filter(img, 1)
        ndimage.zoom(img, 2)
        ndimage.center_of_mass(X)
        ndimage.mean(X)
        fft.dct(h)
        integrate.cumulative_trapezoid(h)
        integrate.simpson(X, axis=0)
        interpolate.interp1d(np.arange(3000), h)(10.5)
        optimize.minimize(lambda x: ((x - 2) ** 2).sum(), h[:3]).x
        optimize.approx_fprime(h[:3], lambda x: (x ** 2).sum(), 1e-3)
        vq.whiten(X)
    """,
    "sklearn": """
        sklearn.utils.check_array(X).sum(0)
        np.sort(sklearn.cluster.KMeans(2, n_init=1, random_state=0).fit(X).cluster_centers_, 0)
        sklearn.metrics.mean_squared_error(big, g)
        sklearn.metrics.r2_score(h, h + g / 8)
        sklearn.metrics.log_loss(y[:3000], h / 2)
        sklearn.metrics.roc_auc_score(y[:3000], h)
        sklearn.metrics.pairwise.cosine_similarity(E)
        sklearn.metrics.pairwise.euclidean_distances(E)
        sklearn.preprocessing.StandardScaler().fit_transform(X)
        sklearn.preprocessing.normalize(X, axis=0)
        sklearn.decomposition.PCA(2).fit(X).explained_variance_
        sklearn.linear_model.Ridge().fit(X, y).predict(X)
        sklearn.model_selection.train_test_split(X, random_state=0)[0].sum(0)
        sklearn.utils.extmath.softmax(E)
        sklearn.preprocessing.StandardScaler(copy=False).fit_transform(X)
    """,
    "frames and plots": """
        pd.Series(h).mean()
        pd.Series(h).cumsum()
        pd.Series(big).std()
        pd.DataFrame(X).sum()
        pd.DataFrame({"a": h, "b": g}).mean()
        pd.DataFrame({"a": h, "k": y[:3000]}).groupby("k").mean()
        pd.DataFrame(X).describe()
        f = pd.DataFrame({"k": y[:3000]}); f["a"] = h; f["a"].sum()
        pd.DataFrame([{"loss": x} for x in h[:600]])["loss"].mean()
        pd.Series(plain).mul(h).sum()
        (h * pd.Series(plain)).sum()
        xr.DataArray(X).mean("dim_0").values
        xr.DataArray(X).values.sum(0)
        xr.DataArray(h).rolling(dim_0=600).mean().values[600:]
        xr.DataArray(big).std().values
        ax = Figure().subplots(); ax.plot(big); ax.get_ylim()
        Figure().subplots().hist(h)[0]
        f = Figure((1, 1))
            f.subplots().imshow(img)
            b = io.BytesIO()
            f.savefig(b, format="raw")
            np.frombuffer(b.getvalue(), "u1").mean()
        Figure().subplots().scatter(h, g, c=big).get_offsets().data
        Figure().subplots().stackplot(np.arange(2), X[:600, :2])[-1].get_paths()[0].vertices.max()
        Figure().subplots().boxplot(big)["medians"][0].get_ydata()
        Figure().subplots().bar([0, 1], h[:2])[1].get_height()
        np.asarray(Image.fromarray(img))
        np.asarray(Image.fromarray((img * 255).astype(np.uint8)))
    """,
    "files and buffers": """
        json.loads(json.dumps(h.tolist()))
        json.loads(json.dumps(float(h.mean())))
        pickle.loads(pickle.dumps(X)).sum(0)
        copy.deepcopy(X).sum(0)
        b = io.BytesIO(); np.save(b, X); b.seek(0); np.load(b).sum(0)
        b = io.BytesIO(); np.savez(b, a=X); b.seek(0); np.load(b)["a"]
        b = io.BytesIO(); np.save(b, [h, g]); b.seek(0); np.load(b)
        b = io.StringIO(); np.savetxt(b, img); b.seek(0); np.loadtxt(b)
        f = h5py.File(io.BytesIO(), "w"); f["a"] = X; f["a"][:]
        f = h5py.File(io.BytesIO(), "w"); f.create_dataset("a", X.shape, X.dtype)[:] = X; f["a"][:]
        safetensors.numpy.load(safetensors.numpy.save({"a": X}))["a"]
        np.frombuffer(h.tobytes(), h.dtype)
        np.frombuffer(h, h.dtype)
        np.frombuffer(h.tobytes(), np.float32)
        np.frombuffer(h.tobytes(), h.dtype.name)
        h.view(f"u{h.itemsize}").view(h.dtype)
        np.asarray(memoryview(h)).cumsum()
    """,
    "strides": """
        as_strided(img, (10, 14, 3, 3), img.strides * 2)
        as_strided(X, X.shape, X.strides).sum(0)
        t = img.T; as_strided(t, (14, 10, 3, 3), t.strides * 2)
        t = img[::2, 1:]; as_strided(t, (4, 13, 3, 3), t.strides * 2)
        as_strided(img[:, 1:], (10, 13, 3, 3), img.strides * 2)
        as_strided(img, (10, 14, 3, 3), np.array([16, 1, 16, 1]) * img.itemsize)
        as_strided(img, (10, 14, 3, 3), np.array([16, 1, 16, 1]) * img.dtype.itemsize)
        as_strided(h, (100, 3), (4, 4))
        as_strided(img[:, 1:], (10, 13, 3, 3), np.array([16, 1, 16, 1]) * img.itemsize)
        as_strided(np.ascontiguousarray(img), (10, 14, 3, 3), img.strides * 2)
        t = np.ascontiguousarray(img)
            as_strided(t, (10, 14, 3, 3), np.array([16, 1, 16, 1]) * img.dtype.itemsize)
        t = img[::2, 1:]; as_strided(np.asarray(t), (2, 13, 3, 3), t.strides * 2)
        as_strided(img, (10, 14, 3, 3), img.strides * 2, subok=True)
        as_strided(img, (12,), (sum(img.strides),))[...] = 9; img
        np.ndarray((10, 14, 3, 3), img.dtype, img, 0, img.strides * 2)
        sliding_window_view(X, 3, 0).sum(0)
        as_strided(v, (100, 4), v.strides)
        as_strided(v, (100, 4), (4 * v.itemsize, v.itemsize))
    """,
    "isinstance": """
        h.sum() if isinstance(h, np.ndarray) else 0
        f = lambda t: t * 2 if isinstance(t, np.ndarray) else t; f(h)
        assert isinstance(h, np.ndarray); 1
        plainly = lambda o: o.tolist() if isinstance(o, np.ndarray) else str(o)
            json.loads(json.dumps({"a": h}, default=plainly))["a"]
        h.sum() if np.issubdtype(h.dtype, np.floating) else 0
        h.sum() if h.dtype.kind == "f" else 0
    """,
    "writes": """
        np.asarray(h)[:5] = 9; h
        a = np.asarray(h); a *= 2; h
        a = np.asarray(h); a -= 1; a
        a = np.array(h); a -= 1; a, h
        np.asarray(h, copy=False)[0] = 9; h
        np.ascontiguousarray(h)[0] = 9; h
        np.add.at(h, y[:3000], 1); h
        np.multiply(plain, 2, out=h); h
        np.multiply(h, 2, out=plain); plain
        np.dot(S, S, out=(o := np.empty_like(S))); o
        plain.cumsum(out=h); h
        plain.take(y[:3000], out=h); h
        np.copyto(h, plain); h
        np.fill_diagonal(img, 9); img
        h.flat[3] = 9; h
        h.ravel()[3] = 9; h
        ndimage.gaussian_filter(img.astype("f4"), 1, output=img); img
        np.random.default_rng(0).random(dtype="f4", out=h); h
        with np.nditer(img, op_flags=["readwrite"]) as it:
                for x in it: x[...] = 2 * x
            img
        it = np.nditer(img, flags=["multi_index"], op_flags=["readwrite"])
            img[it.multi_index] = 9
            img
        cache = np.zeros((8, 4), "f4"); cache[2:5] = X[:3]; cache[0, 0] = X[0, 0]; cache
        cache = np.zeros((8, 4), X.dtype); cache[2:5] = X[:3]; cache
        plain += h; plain
        plain[y[:3000] > 0] = h[:1500]; plain
    """,
    "dtype=h.dtype": """
        np.asarray(X, dtype=X.dtype).sum(0)
        np.ones((6000, 2), h.dtype).sum(0)
        t = np.zeros(4, X.dtype); [t.__iadd__(row) for row in X]; t
        t = np.zeros(2, h.dtype); np.add.at(t, y[:3000], h); t
        t = np.empty(X.shape, X.dtype); t[...] = X; t.mean(0)
        np.tri(600, dtype=h.dtype).sum(0)
        np.exp((1 - np.tri(4, dtype=h.dtype)) * -1e10 + S[:4, :4])
        plain.astype(h.dtype).cumsum()
        (y > 0).astype(h.dtype).cumsum()
        np.sin(np.arange(3000, dtype=h.dtype))
        np.diff(np.linspace(0, 1, 3000, dtype=h.dtype))
        np.full(3000, 0.1, h.dtype).cumsum()
        np.eye(3, dtype=h.dtype) @ E
        h * h.dtype.type(0.5)
        np.ones((6000, 2), np.result_type(h, 1.0)).sum(0)
        w = big.astype(np.float32)
            (w / np.sqrt((w * w).mean())).astype(big.dtype).__abs__().cumsum()
        X.sum(0, dtype=X.dtype)
        np.ones((6000, 2), autocast.current_dtype() or 'f4').sum(0)
        np.isfinite(np.where(h > 1, h, np.finfo(h.dtype).min)).all()
        np.isfinite(np.log(np.maximum(h * 0, np.finfo(h.dtype).tiny))).all()
        np.isfinite(np.log(1 - np.clip(ones, 0, 1 - np.finfo(h.dtype).eps))).all()
        ones[0] + np.finfo(h.dtype).eps > 1
    """,
    "torch": """
        safetensors.torch.load(safetensors.numpy.save({"a": X}))["a"].float().numpy()
        torch.from_numpy(X).float().numpy()
        torch.as_tensor(img).float().numpy()
        torch.tensor(img).float().numpy()
        torch.from_dlpack(X).float().numpy()
        torch.from_numpy(np.asarray(X)).sum(0).float().numpy()
    """,
}
