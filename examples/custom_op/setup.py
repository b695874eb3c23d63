"""python setup.py build_ext --inplace"""

import jitney
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

setup(
    name="my_ops",
    py_modules=[],
    ext_modules=[
        CppExtension(
            "my_ops",
            ["op.cpp"],
            include_dirs=[jitney.include_path],
            extra_link_args=jitney.link_flags,
            py_limited_api=True,  # Links no Python, so that C++ programs can load it too.
        )
    ],
    cmdclass={"build_ext": BuildExtension.with_options(no_python_abi_suffix=True)},
)
