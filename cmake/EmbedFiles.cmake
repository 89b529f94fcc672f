# Run as a script: writes OUTPUT, which holds a {"name", R"(text)"} initialiser for each header under FOLDERS, in order.
# Those are joined by commas. They and the names are relative to ROOT.
string(REPLACE "," ";" folders "${FOLDERS}")
foreach(folder IN LISTS folders)
  file(GLOB_RECURSE own RELATIVE "${ROOT}" "${ROOT}/${folder}/*.cuh" "${ROOT}/${folder}/*.hpp")
  list(APPEND files ${own})
endforeach()
set(entries "")
foreach(name IN LISTS files)
  file(READ "${ROOT}/${name}" text)
  string(APPEND entries "{\"${name}\", R\"embedded(${text})embedded\"},\n")
endforeach()
file(WRITE "${OUTPUT}" "${entries}")
